"""Live calls: audio and images come in as they happen, and the reply is ready when the turn ends."""
