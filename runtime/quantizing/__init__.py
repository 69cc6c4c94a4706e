"""`rb.quantize`: putting a network's layers in integers, within an error budget and where that is faster."""
