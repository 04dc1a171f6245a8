"""The schema of `extraction.yaml`. Run `python configs/person.py` to print it."""

import json

from pydantic import BaseModel, Field


class Person(BaseModel):
    name: str = Field(max_length=40)
    age: int = Field(ge=0, le=120)
    city: str = Field(max_length=40)


if __name__ == "__main__":
    print(json.dumps(Person.model_json_schema(), indent=2))
