# For accelerate: single-node data parallelism (DDP). Pass --num_processes.
compute_environment: LOCAL_MACHINE
mixed_precision: "no"  # Set by the recipe's `precision`.
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
