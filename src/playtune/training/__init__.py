"""The SFT and GRPO stages, as small subclasses of TRL's trainers."""
