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
