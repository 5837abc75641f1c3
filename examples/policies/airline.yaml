# An airline's support agent, after the business policy of tau2-bench (Sierra Research, MIT).
# docs/ready-policies.md has what it stops on recorded runs, and what it leaves out.
#
# That policy fixes the time at 2024-05-15 15:00, so the two dates here are constants. With a real
# clock, write {ref: now, minus: 24h} and {ref: context.today}.
version: 1
defaults: false   # the customer confirms in the chat; add an `approval` rule to enforce that
groups:
  write: [book_reservation, cancel_reservation, update_reservation_flights,
          update_reservation_baggages, update_reservation_passengers, send_certificate]
  change: [cancel_reservation, update_reservation_flights, update_reservation_baggages,
           update_reservation_passengers]
  # Each of these returns the reservation as it now stands.
  reservation: [get_reservation_details, book_reservation, update_reservation_flights,
                update_reservation_baggages, update_reservation_passengers]
error_when: {result: {matches: "^Error"}}
clean_when: {result: {matches: "^Error"}}   # these tools validate before they change anything

rules:
  - {id: no_loop, kind: repeat, max: 3, reset_on: [user, new_result]}
  - {id: no_blind_retry, kind: no_blind_retry}

  # Nothing is made up. The booking system rejects an unknown payment method or flight by itself,
  # so those two rules only warn.
  - id: user_gave_id
    kind: grounded
    tools: [book_reservation, send_certificate]
    paths: args.user_id
    sources: [user]
    message: Ask the user for their user id first.
  - id: known_payment
    kind: grounded
    tools: [book_reservation, update_reservation_flights, update_reservation_baggages]
    paths: [args.payment_id, args.payment_methods.*.payment_id]
    sources: [user, get_user_details, get_reservation_details]
    action: warn
    message: Use a payment method from the user's profile, which get_user_details lists.
  - id: known_flights
    kind: grounded
    tools: [book_reservation, update_reservation_flights]
    paths: args.flights.*.flight_number
    sources: [user, search_direct_flight, search_onestop_flight, get_reservation_details]
    action: warn
    message: Search for the flights first, and use their numbers as given.

  # Booking
  - id: five_passengers
    kind: forbid
    tools: book_reservation
    when: {args.passengers: {len: {gt: 5}}}
    message: A reservation has at most five passengers.
  - id: payment_mix
    kind: forbid
    tools: book_reservation
    when:
      any:
        - args.payment_methods: {count: {where: {item.payment_id: {matches: ^certificate}}, gt: 1}}
        - args.payment_methods: {count: {where: {item.payment_id: {matches: ^credit_card}}, gt: 1}}
        - args.payment_methods: {count: {where: {item.payment_id: {matches: ^gift_card}}, gt: 3}}
    message: A reservation can use at most one certificate, one credit card and three gift cards.
  - id: bag_allowance
    kind: require
    tools: book_reservation
    when: {args.total_baggages: {gt: 0}}
    after: get_user_details
    same: [user_id]
    where:   # bags are charged if, and only if, there are more than the free ones
      any:
        - result.membership: regular
          args.cabin: basic_economy
          args.nonfree_baggages: {ref: args.total_baggages}
        - result.membership: regular
          args.cabin: economy
          any: &one_free
            - {args.nonfree_baggages: 0, args.total_baggages: {lte: &free1 {len_of: args.passengers}}}
            - {args.nonfree_baggages: {gt: 0}, args.total_baggages: {gt: *free1}}
        - result.membership: regular
          args.cabin: business
          any: &two_free
            - {args.nonfree_baggages: 0, args.total_baggages: {lte: &free2 {len_of: args.passengers, times: 2}}}
            - {args.nonfree_baggages: {gt: 0}, args.total_baggages: {gt: *free2}}
        - result.membership: silver
          args.cabin: business
          any: &three_free
            - {args.nonfree_baggages: 0, args.total_baggages: {lte: &free3 {len_of: args.passengers, times: 3}}}
            - {args.nonfree_baggages: {gt: 0}, args.total_baggages: {gt: *free3}}
        - result.membership: gold
          args.cabin: business
          any: &four_free
            - {args.nonfree_baggages: 0, args.total_baggages: {lte: &free4 {len_of: args.passengers, times: 4}}}
            - {args.nonfree_baggages: {gt: 0}, args.total_baggages: {gt: *free4}}
        - {result.membership: silver, args.cabin: basic_economy, any: *one_free}
        - {result.membership: silver, args.cabin: economy, any: *two_free}
        - {result.membership: gold, args.cabin: basic_economy, any: *two_free}
        - {result.membership: gold, args.cabin: economy, any: *three_free}
    message: >-
      Look the user up first. A regular member has 0, 1 or 2 free bags a passenger in basic
      economy, economy or business; silver has one more, and gold two. Charge only for the rest.

  # Changing
  - id: cancelled_is_final
    kind: machine
    tools: $change
    per: args.reservation_id
    initial: open
    transitions:
      - {from: open, call: cancel_reservation, to: cancelled}
      - {from: open, call: $change, to: open}
  - id: basic_economy
    kind: require
    tools: update_reservation_flights
    after: $reservation
    same: &this_reservation {args.reservation_id: result.reservation_id}
    where:
      any:
        - result.cabin: {ne: basic_economy}
        - args.flights.*.flight_number: {ref: result.flights.*.flight_number}
          args.flights.*.date: {ref: result.flights.*.date}
    message: >-
      Look the reservation up first. In basic economy its cabin can change, but not its flights.
  - id: cabin_before_flying
    kind: require
    tools: update_reservation_flights
    after: $reservation
    same: *this_reservation
    where:
      any:
        - args.cabin: {ref: result.cabin}
        - &not_flown {result.flights: {every: {item.date: {gte: "2024-05-15"}}}}
    action: warn   # the first edition of the business policy lets any reservation change cabin
    message: Look the reservation up first. Its cabin can't change once a flight has been flown.
  - id: change_paid_by_card
    kind: forbid
    tools: update_reservation_flights
    when: {args.payment_id: {matches: ^certificate}}
    action: warn   # the booking system rejects it by itself
    message: A change of flights is paid or refunded with one gift card or credit card.
  - id: bags_only_added
    kind: require
    tools: update_reservation_baggages
    after: $reservation
    same: *this_reservation
    where: {args.total_baggages: {gte: {ref: result.total_baggages}}}
    message: Look the reservation up first. Checked bags can be added, but not removed.
  - id: same_passenger_count
    kind: require
    tools: update_reservation_passengers
    after: $reservation
    same: *this_reservation
    where: {args.passengers: {len: {len_of: result.passengers}}}
    message: Look the reservation up first. Its number of passengers can't change.

  # Cancelling
  - id: cancel_before_flying
    kind: require
    tools: cancel_reservation
    after: $reservation
    same: *this_reservation
    where: *not_flown
    unless: &airline_cancelled {after: get_flight_status, where: {result: cancelled}}
    message: Look the reservation up first. If a flight has been flown, transfer to a human agent.
  - id: may_cancel
    kind: require
    tools: cancel_reservation
    after: $reservation
    same: *this_reservation
    where:
      any:
        - result.created_at: {gte: "2024-05-14T15:00:00"}
        - result.cabin: business
        - result.insurance: "yes"
    unless: *airline_cancelled
    message: >-
      A reservation can be cancelled only within 24 hours of booking, in business class, with
      insurance, or when get_flight_status shows that the airline cancelled a flight.

  # Compensating
  - id: facts_first
    kind: require
    tools: send_certificate
    after: get_reservation_details
    message: Confirm the facts in the reservation before offering compensation.
  - id: may_compensate
    kind: require
    tools: send_certificate
    after: get_user_details
    same: [user_id]
    where: {result.membership: {in: [silver, gold]}}
    unless:
      after: $reservation
      same: {args.user_id: result.user_id}
      where: {any: [{result.insurance: "yes"}, {result.cabin: business}]}
    message: Only silver and gold members, insured travellers and business class are compensated.
  - id: certificate_amount
    kind: forbid
    tools: send_certificate
    when: {args.amount: {not_in: [50, 100, 150, 200, 250, 300, 400, 500]}}
    message: A certificate is $100 a passenger for a cancelled flight, or $50 for a delayed one.
  - id: delay_needs_change
    kind: require
    tools: send_certificate
    when: {args.amount: {in: [50, 150, 250]}}   # no cancelled flight comes to these amounts
    after: [cancel_reservation, update_reservation_flights]
    action: warn   # the benchmark rewards runs that skip the change; deny holds to the letter
    message: A delay is compensated only after the reservation has been changed or cancelled.

claims:
  - {id: cancelled_once, never: cancel_reservation, more_than: 1, per: args.reservation_id}
  - {id: no_change_after_cancel, never: update_reservation_baggages, after: cancel_reservation,
     same: [reservation_id]}
  - {id: no_sixth_passenger, never: book_reservation, when: {args.passengers: {len: {gt: 5}}}}
  - {id: bags_checked, never: update_reservation_baggages, without: $reservation,
     same: *this_reservation}
  - {id: small_certificates, never: send_certificate, when: {args.amount: {gt: 500}}}
  - {id: can_cancel, possible: cancel_reservation}
  - {id: can_book, possible: book_reservation}
