from .core.gate import Gate as Gate
from .data_extraction.canary_insertion import canaries as canaries
from .data_extraction.pipeline import memorization as memorization
from .defense_search.pipeline import defend as defend
from .errors import InputError as InputError
from .membership.pipeline import audit as audit
from .model_extraction.pipeline import extract as extract
from .model_inversion.pipeline import invert as invert
from .models.chat.rag import Rag as Rag
from .models.classifier.estimator import PartialTree as PartialTree
from .models.surrogate.surrogate import Surrogate as Surrogate
from .report.comparison import compare as compare
from .report.report import Report as Report
from .report.report import json_schema as json_schema

__version__: str
