# Step 2 of 3: score each answer by the log-probability that a judge accepts it.
# A row is a record of step 1: `text` is the answer, and `input` is the question's row.
model: HuggingFaceTB/SmolLM2-135M-Instruct
input: outputs/answers/
output: outputs/judgements/
task: score
template: "Question: {{ input.question }}\nAnswer: {{ text }}\nIs the answer correct? Reply Yes or No."
chat: true
continuations: ["Yes"]
