services:
  omni:
    build: .
    command: [Qwen/Qwen3-Omni-30B-A3B-Instruct, --log-format, json]
    environment:
      OMNI_API_KEY: ${OMNI_API_KEY:?set it to the keys that clients will send, with commas between them}
      HF_TOKEN:
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - cache:/cache
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
    init: true  # or SIGTERM would be ignored while the model loads
    stop_grace_period: 70s  # longer than the drain and the exit after it
    restart: unless-stopped

volumes:
  cache:
