# The default rules hold too: a write needs approval (write_approval), a fourth identical call is
# refused (no_loop), and so is the retry of a write that may have happened (no_blind_retry).
version: 1
rules:
  - id: look_before_refund
    kind: require
    tools: issue_refund
    after: get_order
    same: [order_id]
    where:
      result.customer_id: {eq: {ref: context.customer_id}}
      result.total: {gte: {ref: args.amount}}
    message: look the order up first; only the customer's own can be refunded, up to its total
  - {id: token_budget, kind: limit, tools: $model, sum: usage.total_tokens, max: 50000}
