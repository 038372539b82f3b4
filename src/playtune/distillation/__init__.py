"""On-policy distillation: teachers, losses, gold trajectories and pruning."""
