import peft, transformers

model = peft.AutoPeftModelForCausalLM.from_pretrained("tuned")
tokenizer = transformers.AutoTokenizer.from_pretrained("tuned")
