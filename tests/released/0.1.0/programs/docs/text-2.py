from espflock.data.corpus import read_corpus
from espflock.models.catalog import load_model

tokenizer = load_model("fables").tokenizer
training, held_out = read_corpus("my.txt", tokenizer, context=64).hold_out(seed=0)
print(training.targets, tokenizer.decode(held_out[0].tokens))
