"""All that is known of earlier formats: functions from an old record to today's."""
