# Two more slices on each side as input channels.
context_slices: 2
