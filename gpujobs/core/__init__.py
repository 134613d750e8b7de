"""What the client, the service and the workers share: errors, types, wire formats, the op table and the checker."""
