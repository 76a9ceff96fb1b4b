"""LoRA adapters as PEFT saves them, and what they change in a package."""
