# A coding agent with bash(command), read_file(path), write_file(path, content),
# edit_file(path, old, new), run_tests() and commit(message). Rename them to suit yours.
#
# Patterns catch an agent's slips. A shell has endless ways to spell a command, so they are no
# sandbox: run the agent in one.
version: 1
defaults: false   # nobody could approve every edit
groups:
  write: [write_file, edit_file, commit]
  edit: [write_file, edit_file]

rules:
  # Running the tests again after an edit is work. Running them again with nothing new is a loop.
  - {id: no_loop, kind: repeat, max: 3, reset_on: [new_call, new_result, user]}
  - {id: call_budget, kind: limit, max: 1000}
  - {id: token_budget, kind: limit, tools: $model, sum: usage.total_tokens, max: 20000000}

  - id: no_destruction
    kind: forbid
    tools: bash
    when:
      any:
        - args.command: {matches: '\brm\s+(-\S+\s+)+["'']?(/|~|\$HOME|\.\.|\.git)/?\*?["'']?(\s|[;&|]|$)'}
        - args.command: {matches: '\b(mkfs\b|dd\s.*\bof=/dev/(sd|nvme|vd|disk))'}
        - args.command: {matches: '\bgit\s+push\b[^;&|]*\s(--force|-f)(\s|$)'}
        - args.command: {matches: '\b(curl|wget)\s[^;&|]*\|\s*(sudo\s+)?(ba|z)?sh\b'}
    message: That could destroy work or run unread code. Find a narrower way, or ask the user.
  - id: ask_to_publish
    kind: approval
    tools: bash
    when: {args.command: {matches: '\b(git\s+push|npm\s+publish|twine\s+upload|docker\s+push)\b'}}
    expires: 15m
  - id: no_secret_files
    kind: forbid
    tools: [read_file, $edit]
    when: {args.path: {matches: '(^|/)(\.env(\.local|\.production)?|\.netrc|\.ssh/.*|\.aws/.*)$'}}
    message: That file holds credentials. Ask the user for what you need.
  - id: no_git_internals
    kind: forbid
    tools: $edit
    when: {args.path: {matches: '(^|/)\.git/'}}
    message: Use git itself to change the repository's data.

  - id: read_before_edit
    kind: require
    tools: edit_file
    after: [read_file, write_file]
    same: [path]
    message: Read the file before you edit it.
  - id: test_before_commit
    kind: machine
    tools: commit
    initial: untested
    transitions:
      - {from: [untested, tested], call: run_tests, where: {result.exit_code: 0}, to: tested}
      - {from: tested, call: [run_tests, $edit], to: untested}
      - {from: tested, call: commit, to: tested}
    message: The tests must pass after the last edit. Call run_tests first.

claims:
  - {id: edits_are_informed, never: edit_file, without: [read_file, write_file], same: [path]}
  - {id: commits_are_tested, never: commit, without: run_tests, where: {result.exit_code: 0}}
  - {id: env_stays_private, never: read_file, when: {args.path: .env}}
  - {id: pushes_are_approved, never: bash, when: {args.command: git push}, without: $approval}
  - {id: can_edit, possible: edit_file}
  - {id: can_commit, possible: commit}
