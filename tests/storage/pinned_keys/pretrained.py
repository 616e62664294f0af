from tests.storage.pinned_keys import parse_keys

PRETRAINED_KEYS = parse_keys("name revision fingerprint files feature_version shortcut_length shortcut_pooling")
