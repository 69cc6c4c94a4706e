; What the driver needs, and TVM's IR cannot say.

define i64 @rabbet_load(ptr %word) {
  %value = load atomic i64, ptr %word seq_cst, align 8
  ret i64 %value
}

; Each of these three gives the word's earlier value.

define i64 @rabbet_exchange(ptr %word, i64 %value) {
  %before = atomicrmw xchg ptr %word, i64 %value seq_cst
  ret i64 %before
}

define i64 @rabbet_add(ptr %word, i64 %value) {
  %before = atomicrmw add ptr %word, i64 %value seq_cst
  ret i64 %before
}

define i64 @rabbet_raise(ptr %word, i64 %value) {
  %before = atomicrmw max ptr %word, i64 %value seq_cst
  ret i64 %before
}

define i64 @rabbet_call(i64 %address, ptr %arguments, i64 %first, i64 %end, i64 %thread) {
  %routine = inttoptr i64 %address to ptr
  call void %routine(ptr %arguments, i64 %first, i64 %end, i64 %thread)
  ret i64 0
}

; These two stop at the ends of the type's range.

define i64 @rabbet_sum(i64 %x, i64 %y) {
  %sum = call i64 @llvm.sadd.sat.i64(i64 %x, i64 %y)
  ret i64 %sum
}

define i64 @rabbet_product(i64 %x, i64 %y) {
  %product = call i64 @llvm.smul.fix.sat.i64(i64 %x, i64 %y, i32 0)
  ret i64 %product
}

define i64 @rabbet_copy(i64 %target, i64 %source, i64 %count) {
  %to = inttoptr i64 %target to ptr
  %from = inttoptr i64 %source to ptr
  call void @llvm.memmove.p0.p0.i64(ptr %to, ptr %from, i64 %count, i1 false)
  ret i64 0
}
