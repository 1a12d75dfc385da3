"""An app that knows nothing of seawall: it asks for a greeting, and texts it in a loop."""

import sys

from openai import OpenAI
from twilio.base.exceptions import TwilioRestException
from twilio.rest import Client

answer = OpenAI(api_key="test-key").chat.completions.create(
    model="m", messages=[{"role": "user", "content": "Greet me."}]
)
greeting = answer.choices[0].message.content
print(greeting)

twilio = Client("AC123", "test-token")
for _ in range(int(sys.argv[1])):
    try:
        twilio.messages.create(to="+15005550001", from_="+15005550006", body=greeting)
    except TwilioRestException as error:
        print(error.code)
print(twilio.verify.v2.services("VA1").fetch().friendly_name)
