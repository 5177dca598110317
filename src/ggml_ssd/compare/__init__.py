"""`ggml-ssd compare`: the user's own llama-server, as stock and with the backend."""
