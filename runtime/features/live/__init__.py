"""Live calls: sound and pictures come in as they happen, and the reply is ready when the turn ends."""
