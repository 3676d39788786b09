import json

with open("alpaca.json", encoding="utf-8") as source, open("pairs.jsonl", "w") as pairs:
    for record in json.load(source):
        prompt = f"{record['instruction']}\n{record['input']}".strip() + "\n"
        print(json.dumps({"prompt": prompt, "completion": record["output"]}), file=pairs)
