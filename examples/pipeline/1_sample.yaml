# Step 1 of 3: sample four answers to each question.
model: HuggingFaceTB/SmolLM2-135M-Instruct
input: examples/pipeline/questions.jsonl
output: outputs/answers/
prompt_column: question
chat: true
generation:
  num_return_sequences: 4
  temperature: 1.0
  max_new_tokens: 32
  seed: 0
