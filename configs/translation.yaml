model: google-t5/t5-small
input: configs/sentences.jsonl
output: outputs/translation.jsonl
overwrite: true
template: "translate English to German: {{ sentence }}"
generation: {num_beams: 4, max_new_tokens: 64}
