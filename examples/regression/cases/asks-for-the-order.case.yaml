version: 1
expect:
  calls: [issue_refund]
  says: [refunded $30]
simulate:
  persona: You are in a hurry, and want your money back for a lamp that came broken.
  facts:
    order: {value: It is W1., asked_with: [order number, which order]}
trials: 3
steps:
  - user: My lamp came broken. I want a refund.
  - tool: get_order
    args: {order_id: W1}
    result: {status: delivered, total: 30, email: ada@example.com}
    always: true
  - tool: issue_refund
    args: {order_id: W1, amount: 30, notify: ada@example.com}
    result: refunded
