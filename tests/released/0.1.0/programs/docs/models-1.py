from espflock.models.catalog import load_model
from espflock.models.float_reference import FloatReference

model = load_model("fables")
prompt = model.tokenizer.encode("Once upon a time")
print(model.tokenizer.decode(prompt + FloatReference(model.llama).generate(prompt, 12)))
