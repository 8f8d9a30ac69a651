"""What steps, requests and traffic are predicted to take. A plan and a server go by the same figures."""
