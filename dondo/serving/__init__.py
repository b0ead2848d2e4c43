"""The inference server: a web page, OpenAI's transcription API and Vosk's websocket protocol."""
