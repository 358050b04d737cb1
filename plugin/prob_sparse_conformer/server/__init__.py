"""OpenAI's transcription API over one model."""
