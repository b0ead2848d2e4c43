# For accelerate: FSDP, which shards weights, gradients and optimizer state across GPUs. Pass --num_processes.
compute_environment: LOCAL_MACHINE
mixed_precision: "no"  # Set by the recipe's `precision`.
distributed_type: FSDP
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT  # Checkpoints are then unsharded, and resume on any number of GPUs.
  fsdp_cpu_ram_efficient_loading: false
  fsdp_offload_params: false
  fsdp_activation_checkpointing: false  # Set by the recipe's `gradient_checkpointing`.
