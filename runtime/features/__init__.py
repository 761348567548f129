"""What `Omni` offers on top of the engine: chat, speak, transcribe, generate and live calls."""
