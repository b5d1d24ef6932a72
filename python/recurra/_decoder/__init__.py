"""The teacher-forced loop of `AttentionDecoder`."""
