# The checkpoint brings its own beams, length penalty and n-gram ban.
model: facebook/bart-large-cnn
input: configs/articles.jsonl
output: outputs/summaries.jsonl
overwrite: true
prompt_column: article
generation: {truncate: right, min_length: 20}
