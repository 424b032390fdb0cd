"""Going back to the last commit, and which of Kafka's errors call for it."""

from confluent_kafka import KafkaError

from inferstream.errors import SetupError

_ABOUT_SIZE = {"MSG_SIZE_TOO_LARGE", "RECORD_LIST_TOO_LARGE"}
_REFUSALS = _ABOUT_SIZE | {
    *("INVALID_RECORD", "_INVALID_DIFFERENT_RECORD", "INVALID_MSG", "INVALID_TIMESTAMP", "POLICY_VIOLATION"),
    *("UNSUPPORTED_FOR_MESSAGE_FORMAT", "UNSUPPORTED_COMPRESSION_TYPE", "TOPIC_AUTHORIZATION_FAILED"),
    *("TOPIC_EXCEPTION", "UNKNOWN_TOPIC_OR_PART", "UNKNOWN_TOPIC_ID", "_UNKNOWN_TOPIC", "_UNKNOWN_PARTITION"),
}
"""A broker's answers to a record or its topic, rather than to the producer."""
_LASTING = {
    *("UNKNOWN", "INVALID_REQUEST", "UNSUPPORTED_VERSION", "_UNSUPPORTED_FEATURE", "INVALID_REQUIRED_ACKS"),
    *("OFFSET_METADATA_TOO_LARGE", "INVALID_COMMIT_OFFSET_SIZE", "GROUP_AUTHORIZATION_FAILED"),
    "TRANSACTIONAL_ID_AUTHORIZATION_FAILED",
}
"""What no outage, rebalance or fencing explains."""


class Rewind(Exception):
    """Replies may have been lost. Everything since the last commit must be done again."""

    def __init__(self, reason: str, *, may_last: bool = False) -> None:
        super().__init__(reason)
        self.may_last = may_last
        """Whether the cause is one that waiting is not known to cure."""


def is_refusal(error: KafkaError) -> bool:
    return error.name() in _REFUSALS


def is_about_size(error: KafkaError) -> bool:
    return error.name() in _ABOUT_SIZE


def rewind_for(error: KafkaError) -> Rewind | SetupError:
    """What to raise for an error of the producer."""
    if error.code() == KafkaError.CLUSTER_AUTHORIZATION_FAILED:
        return SetupError(
            "Kafka gives this worker no producer id; grant it IdempotentWrite on the cluster "
            "(on MSK, kafka-cluster:WriteDataIdempotently)"
        )
    return Rewind(error.str(), may_last=error.name() in _LASTING)
