version: 1
rules:
  - id: delivered_only
    kind: require
    tools: issue_refund
    after: get_order
    same: [order_id]
    where: {result.status: delivered}
    message: Only a delivered order can be refunded.
  - {id: write_approval, kind: approval, tools: issue_refund, when: {args.amount: {gt: 100}}}
