"""Print as JSON the settings of every --arch named in the arguments. Run this with upstream's interpreter."""

import argparse
import json
import sys

from fairseq.models import ARCH_CONFIG_REGISTRY

settings = {name: argparse.Namespace() for name in sys.argv[1:]}
for name, namespace in settings.items():
    ARCH_CONFIG_REGISTRY[name](namespace)
print(json.dumps({name: vars(namespace) for name, namespace in settings.items()}))
