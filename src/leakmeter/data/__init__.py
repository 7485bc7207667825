"""Input records: file readers, validation and the datasets that audits run on."""
