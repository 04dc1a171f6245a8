# Extracts JSON. The schema is the output of `python configs/person.py`, which makes it from a pydantic class.
model: HuggingFaceTB/SmolLM2-135M-Instruct
input: configs/people.jsonl
output: outputs/extraction.jsonl
overwrite: true
chat: true
template: "Extract the person's name, age and city as JSON.\n\n{{ text }}"
generation:
  max_new_tokens: 64
  json_schema:
    {
      "properties": {
        "name": {"maxLength": 40, "title": "Name", "type": "string"},
        "age": {"maximum": 120, "minimum": 0, "title": "Age", "type": "integer"},
        "city": {"maxLength": 40, "title": "City", "type": "string"}
      },
      "required": ["name", "age", "city"],
      "title": "Person",
      "type": "object"
    }
