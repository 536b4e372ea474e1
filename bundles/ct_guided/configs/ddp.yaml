# Data-parallel training under torchrun, on one node or several. batch_size stays the total over all processes.
ddp: true
