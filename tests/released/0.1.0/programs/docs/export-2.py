base = transformers.AutoModelForCausalLM.from_pretrained("tuned/base")
model = peft.PeftModel.from_pretrained(base, "tuned")
