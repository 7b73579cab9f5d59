import torch
from transformers import BertConfig, BertModel, BertTokenizer


def write_encoder(folder, words):
    """A tiny, randomly initialised BERT that knows these words. Returns the option for it."""
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words.split()]
    BertTokenizer(vocab={word: n for n, word in enumerate(vocabulary)}).save_pretrained(folder)
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        initializer_range=0.2,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    model = BertModel(config)
    model.embeddings.position_embeddings.weight.data /= 10  # Or a word's place would drown it.
    model.save_pretrained(folder)
    return f"--encoder={folder}"
