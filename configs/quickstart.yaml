model: HuggingFaceTB/SmolLM2-135M-Instruct
input: configs/quickstart.jsonl
output: outputs/quickstart.jsonl
overwrite: true
chat: true
generation:
  max_new_tokens: 64
  repetition_penalty: 1.1
  prompt_ignore_length: all
