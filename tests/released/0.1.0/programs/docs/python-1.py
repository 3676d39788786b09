from espflock import api
from espflock.demo import SHIP_LOG

where = api.Where(reference=True)  # or sim="6xesp32-s3", or ports=["/dev/ttyUSB0"]; Where() finds your boards
run = api.train(
    "fables-mini",
    SHIP_LOG,
    where=where,
    epochs=0.5,
    schedule="cosine",
    on_step=lambda step: print(step["step"], step["loss"], step["gradient_norm"]),
    on_epoch=lambda step: print("epoch", step["epoch"], "done"),
)
print(run["loss_before"], run["loss_after"], api.report(run["run"])["report"])
api.export("fables-mini", "my-adapter", format="peft", adapter=run["adapter"])

with api.writer("fables-mini", where=where, adapter=run["adapter"], tokens=20, top_p=0.9) as writer:
    for prompt in ("Ship log", "Captain"):
        print(writer.write(prompt)["text"])
