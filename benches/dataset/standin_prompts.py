"""Prints 200 requests of the kinds that the stand-in model was trained on, as JSON Lines."""

import json
import random

PARAMETERS = {
    "glob": {"pattern": "string"},
    "read_file": {"path": "string"},
    "write_file": {"path": "string", "content": "string"},
    "get_weather": {"city": "string"},
    "add": {"a": "number", "b": "number"},
}
WORDS = ["river", "copper", "lantern", "seven", "quiet", "orchard", "signal", "winter", "paper", "harbour"]
CITIES = ["Paris", "北京", "Oslo", "São Paulo", "Cairo", "東京", "Lima", "Zürich"]


def declare(name: str) -> dict[str, object]:
    properties = {field: {"type": kind} for field, kind in PARAMETERS[name].items()}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def request(dice: random.Random) -> str:
    (one, two, three), cities = dice.sample(WORDS, 3), dice.sample(CITIES, 2)
    kinds = [
        f"List all .{dice.choice(['rs', 'py', 'md', 'txt'])} files",
        f"Read the file {one}/{two}.rs",
        f'Write "{one} {two}" to {three}.txt',
        f"What is the weather in {cities[0]} and {cities[1]}?",
        f"Add {dice.randrange(1000)} and {dice.randrange(1000)}",
        f'Say "{one} {two} {three}"',
        f"Count to {dice.randrange(3, 20)}",
    ]
    return dice.choice(kinds)


if __name__ == "__main__":
    for seed in range(200):
        print(json.dumps({"prompt": request(random.Random(seed)), "tools": list(map(declare, PARAMETERS))}))
