model: openai/whisper-tiny
input: configs/recordings.jsonl
output: outputs/transcription.jsonl
overwrite: true
