"""Helpers that derive fine-tuned checkpoints from a tiny one."""

import json

import transformers

load_network = transformers.WhisperForConditionalGeneration.from_pretrained


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | fields))


def write_lora_adapter(base_directory, directory, added_tokens=(), **lora_options):
    """Save a random LoRA adapter to `directory`, and return the peft model."""
    import peft  # slow to import, so not during test collection

    network = load_network(base_directory)
    if added_tokens:
        tokenizer = transformers.WhisperTokenizer.from_pretrained(base_directory)
        tokenizer.add_tokens(list(added_tokens))
        tokenizer.save_pretrained(directory)
        network.resize_token_embeddings(len(tokenizer))
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "fc1"], init_lora_weights=False, **lora_options
    )
    peft_model = peft.get_peft_model(network, config)
    peft_model.save_pretrained(directory)
    return peft_model.eval()
