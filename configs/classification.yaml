# Classifies each row of a CSV file. A record's `choice_logprobs` has the log-probability of each label.
model: HuggingFaceTB/SmolLM2-135M-Instruct
input: configs/reviews.csv
output: outputs/classification.jsonl
overwrite: true
chat: false
template: |-
  Review: The best lamp that I have ever owned.
  Sentiment: positive

  Review: It arrived late and does not work.
  Sentiment: negative

  Review: {{ review }}
  Sentiment:
generation:
  choices: [" positive", " negative"]
  choice_logprobs: true
