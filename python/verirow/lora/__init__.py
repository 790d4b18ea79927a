"""LoRA adapters, under vLLM's import path."""
