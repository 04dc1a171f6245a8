"""The prompts for real checkpoints."""

PROMPTS = [
    "Hello",
    "The lighthouse keeper wrote in the log:",
    "def mean(values):\n    total = 0\n    for value in",
    "Café au lait costs 3 € in Zürich, and 東京 is far away. Then",
    # Longer than GPT-Neo's local window.
    " ".join(f"On day {day} the ferry carried {day * 37 % 101} people across the bay." for day in range(24)),
]
SENTENCES = [
    "translate English to German: The ferry leaves at nine, unless the fog is too thick.",
    "Answer the question. What do bees make?",
    f"summarize: {PROMPTS[-1]}",
]
ARTICLE = (
    "The town council voted on Tuesday to replace the old swing bridge over the harbour with a tunnel for "
    "cyclists and pedestrians. The bridge, built in 1911, has been stuck open four times since January, and"
    " repairs would cost nearly as much as the new crossing. Work is due to start next spring and will take"
    " two years. Fishing crews welcomed the decision, because they will no longer have to wait for the "
    "bridge at high tide. A local history society said it would appeal, and has collected 3,000 signatures."
    " The council has offered to move the iron span to a park, where it could carry a footpath over the "
    "boating lake."
)
