# A shop's support agent, after the business policy of tau2-bench (Sierra Research, MIT).
# docs/ready-policies.md has what it stops on recorded runs, and what it leaves out.
version: 1
defaults: false   # the customer confirms in the chat; add an `approval` rule to enforce that
groups:
  write: [cancel_pending_order, modify_pending_order_address, modify_pending_order_items,
          modify_pending_order_payment, return_delivered_order_items,
          exchange_delivered_order_items, modify_user_address]
  pending: [cancel_pending_order, modify_pending_order_address, modify_pending_order_items,
            modify_pending_order_payment]
  delivered: [return_delivered_order_items, exchange_delivered_order_items]
  closing: [cancel_pending_order, modify_pending_order_items, return_delivered_order_items,
            exchange_delivered_order_items]
  swap: [modify_pending_order_items, exchange_delivered_order_items]
  authenticate: [find_user_id_by_email, find_user_id_by_name_zip]
error_when: {result: {matches: "^Error"}}
clean_when: {result: {matches: "^Error"}}   # these tools validate before they change anything

rules:
  - {id: no_loop, kind: repeat, max: 3, reset_on: [user, new_result]}
  - {id: no_blind_retry, kind: no_blind_retry}

  # Who is asking
  - id: authenticated
    kind: require
    tools: [$pending, $delivered]
    after: $authenticate
    message: First find the user's id by their email, or by their name and zip code.
  - id: early_lookup
    kind: require
    tools: get_order_details
    after: $authenticate
    action: warn   # the business policy forbids telling, not looking; deny keeps orders out of reach
  - id: own_profile
    kind: require
    tools: [get_user_details, modify_user_address]
    after: $authenticate
    same: {args.user_id: result}
    message: Use only the user id that was found by email, or by name and zip code.

  # What an order's status allows
  - id: is_pending
    kind: require
    tools: $pending
    after: [get_order_details, $pending]   # each returns the order as it now stands
    same: [order_id]
    where: {result.status: pending}
    message: Check the order first. Only a pending order can be cancelled or modified.
  - id: is_delivered
    kind: require
    tools: $delivered
    after: get_order_details
    same: [order_id]
    where: {result.status: delivered}
    message: Check the order first. Only a delivered order can be returned or exchanged.
  - id: one_action
    kind: machine
    tools: $closing
    per: args.order_id
    initial: open
    transitions:
      - {from: open, call: $closing, to: closed}
    message: An order is cancelled, returned, exchanged or has its items modified only once.
  - id: cancel_reason
    kind: forbid
    tools: cancel_pending_order
    when: {args.reason: {not_in: [no longer needed, ordered by mistake]}}
    message: The reason must be 'no longer needed' or 'ordered by mistake'.

  # Items
  - id: items_in_order
    kind: require
    tools: [return_delivered_order_items, $swap]
    after: get_order_details
    same: [order_id]
    where: {args.item_ids: {every: {item: {in: {ref: result.items.*.item_id}}}}}
    message: Check the order first, and name only items that are in it.
  - id: one_for_one
    kind: forbid
    tools: $swap
    when:
      any:
        - args.new_item_ids: {len: {ne: {len_of: args.item_ids}}}
        - args.new_item_ids: {ref: args.item_ids}
    message: Each item is replaced by one other variant of the same product.
  - id: known_variants
    kind: grounded
    tools: $swap
    paths: args.new_item_ids
    sources: [user, get_product_details, get_order_details]
    message: Look the product up, and use the item id of an available variant.

  # Payment
  - id: known_payment
    kind: grounded
    tools: [$swap, return_delivered_order_items, modify_pending_order_payment]
    paths: args.payment_method_id
    sources: [user, get_user_details, get_order_details]
    message: Use a payment method from the user's profile, which get_user_details lists.
  - id: refund_destination
    kind: require
    tools: return_delivered_order_items
    when: {not: {args.payment_method_id: {matches: ^gift_card}}}
    after: get_order_details
    same: [order_id]
    where: {args.payment_method_id: {in: {ref: result.payment_history.*.payment_method_id}}}
    message: A refund goes to the order's original payment method, or to an existing gift card.
  - id: other_payment
    kind: require
    tools: modify_pending_order_payment
    after: get_order_details
    same: [order_id]
    where: {args.payment_method_id: {ne: {ref: result.payment_history.0.payment_method_id}}}
    message: The new payment method must differ from the original one.

claims:
  - {id: no_anonymous_return, never: return_delivered_order_items, without: $authenticate}
  - {id: own_address_only, never: modify_user_address, without: $authenticate,
     same: {args.user_id: result}}
  - {id: pending_only, never: cancel_pending_order, without: [get_order_details, $pending],
     same: [order_id], where: {result.status: pending}}
  - {id: cancelled_once, never: cancel_pending_order, more_than: 1, per: args.order_id}
  - {id: can_cancel, possible: cancel_pending_order}
  - {id: can_return, possible: return_delivered_order_items}
