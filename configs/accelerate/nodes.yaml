# For accelerate: multi-node DDP. Pass each node its --machine_rank, and all the same --main_process_ip.
compute_environment: LOCAL_MACHINE
mixed_precision: "no"  # Set by the recipe's `precision`.
distributed_type: MULTI_GPU
rdzv_backend: static
same_network: true
main_process_ip: 127.0.0.1
main_process_port: 29500
machine_rank: 0
num_machines: 2
num_processes: 2  # The total over all nodes.
