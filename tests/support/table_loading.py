"""Loading one table as an audit does, but without a model to select the parse options."""

from leakmeter.data.files import get_source_path
from leakmeter.data.tables.loading import InputLoader


def load_split(source, schema, config, role, template=None):
    """Load one input with the default parse options. See `InputLoader` for the arguments."""
    split = InputLoader(source, schema, config, role).load(template=template)
    return split.attach_file_metadata(get_source_path(source))
