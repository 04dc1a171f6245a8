# Step 3 of 3: keep each question's best answer. This step runs no model.
# A row is a record of step 2, whose `input` is a record of step 1.
input: outputs/judgements/
output: outputs/best.jsonl
task: select
group_by: input.index
maximize: logprob
template: "{{ input.text }}"
