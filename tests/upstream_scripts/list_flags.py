"""Print as JSON the translation flags of every upstream command. Run this with upstream's interpreter."""

import json

from fairseq import options

TRAINING_VARIANTS = [
    "--task translation --arch transformer --lr-scheduler inverse_sqrt --criterion cross_entropy",
    "--task multilingual_translation --arch multilingual_transformer --lr-scheduler cosine",
    "--task translation_multi_simple_epoch --arch mbart_base --lr-scheduler polynomial_decay",
    "--arch transformer --optimizer adam --criterion label_smoothed_cross_entropy",
]
DECODING_VARIANTS = [
    "--task translation --bpe sentencepiece --sentencepiece-model x --scoring sacrebleu",
    "--task multilingual_translation --bpe subword_nmt --bpe-codes x --tokenizer moses",
    "--task translation_multi_simple_epoch --bpe fastbpe --bpe-codes x",
]
COMMANDS = {
    "train": (options.get_training_parser, TRAINING_VARIANTS),
    "generate": (options.get_generation_parser, DECODING_VARIANTS),
    "interactive": (options.get_interactive_generation_parser, DECODING_VARIANTS),
    "validate": (options.get_validation_parser, DECODING_VARIANTS),
}

flags = {"preprocess": set(options.get_preprocessing_parser()._option_string_actions)}
for command, (create_parser, variants) in COMMANDS.items():
    for arguments in variants:
        parser = create_parser()
        options.parse_args_and_arch(parser, ["data", *arguments.split()])  # adds the selected components' flags
        flags.setdefault(command, set()).update(parser._option_string_actions)
print(json.dumps({command: sorted(names) for command, names in flags.items()}))
